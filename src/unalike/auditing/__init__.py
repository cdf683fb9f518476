"""The `audit` job, which finds the classes and groups on which a classifier fails or overfits."""
