"""Devices that are C libraries, behind the table of functions in `lmcast_device.h`."""
