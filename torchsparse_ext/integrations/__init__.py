"""Support for other libraries. Each public module imports the library that it is named after."""
