"""The layers that bring data into a net, and take it out. Importing this registers them."""
