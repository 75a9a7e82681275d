"""Sources, the stored array format, and the feeds that turn it into batches."""
