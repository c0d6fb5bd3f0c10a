"""The flight recorder: the node's end of the pipe, the writer process, and the reader."""
