"""The contract between capture and the backends: graphs, slots, programs and their memory."""
