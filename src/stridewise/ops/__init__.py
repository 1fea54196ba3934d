"""One module per family of ops: public functions, shape rules, kernel choice and gradient rules."""
