"""Recording what a forward does, on a copy of the model that holds no weights."""
