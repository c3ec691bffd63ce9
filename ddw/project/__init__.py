"""A project's folder: its layout, and the records that ddw keeps in it."""
