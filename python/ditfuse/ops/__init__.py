"""One module for each family of ops: public functions, shape rules and registration."""
