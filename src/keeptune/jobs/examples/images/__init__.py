"""Labelled images: class folders, IDX files and npz archives."""
