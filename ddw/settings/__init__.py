"""Every option's name, default and help, written once. Imports no torch."""
