"""`Recipe`: all optimization settings as plain data, and the code that builds `tx` from them."""
