"""What the report says: results in, blocks out. It lays nothing out and computes no statistic."""
