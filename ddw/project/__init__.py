"""What a project records: what its fit and each of its results were made from."""
