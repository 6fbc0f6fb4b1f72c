"""The adversary inside a running Flower app, and the capture that it keeps."""
