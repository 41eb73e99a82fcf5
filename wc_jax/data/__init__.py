"""Reading recordings and training sets, and loading batches with Grain."""
