"""One run: the model, the data, the loop, and the record that it leaves."""
