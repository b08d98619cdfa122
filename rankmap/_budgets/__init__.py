"""The calls that tell a rank, once it is placed, how much memory it may use."""
