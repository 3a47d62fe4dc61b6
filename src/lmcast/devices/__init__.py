"""The `Device` protocol and the devices. Each has a half that compiles and a half that runs."""
