"""Convert the user's data into batches for any model, and collect statistics of the resulting activations."""
