"""The model library: the table of models, and downloading, packing, testing and deleting them."""
