"""Each stock criterion's loss, computed on a padded batch without reading the device.

The stock criterion stays in place: it turns our sums into meters, and its name is in checkpoints.
"""
