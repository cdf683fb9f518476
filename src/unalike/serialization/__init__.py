"""The on-disk format of saved models: its schema, its migrations, and saving and loading."""
