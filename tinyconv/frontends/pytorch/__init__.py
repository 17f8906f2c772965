"""The PyTorch importer. Importing this package imports torch."""
