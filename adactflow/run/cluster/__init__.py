"""Running on several devices: launchers, sharding and coordinated stopping."""
