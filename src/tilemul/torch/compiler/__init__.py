"""The back end for `torch.compile`: from the graph that Dynamo captures to native programs."""
