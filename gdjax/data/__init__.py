"""Arrays from the data that users hold, minibatch sampling, chunking, and streamed sources."""
