"""The base class of all results, and the HTML templates, table formatting and plot style that reports share."""
