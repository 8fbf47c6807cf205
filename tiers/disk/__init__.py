"""The disk tier: a file per chunk, and a catalog that the processes of one host share."""
