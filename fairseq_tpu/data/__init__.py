"""A batch's way from the disk to the devices.

`sources` reads and pads examples, `batching` plans shapes from their lengths, and `feeding` takes
fairseq's batches through both, in worker processes.
"""
