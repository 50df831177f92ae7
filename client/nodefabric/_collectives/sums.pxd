from fabric_core.native.memory cimport Memory
