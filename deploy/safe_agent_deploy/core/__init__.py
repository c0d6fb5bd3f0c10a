"""The spec, results, errors, YAML parsing, and the sensor geometry shared with simulation."""
