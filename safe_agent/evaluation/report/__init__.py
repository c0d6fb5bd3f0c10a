"""`evaluate --report`: `robustness` measures, `findings` grades, and `page` writes the HTML."""
