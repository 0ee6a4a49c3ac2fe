"""What is counted and kept of the predictions. `monitor.Monitor` is the way in."""
