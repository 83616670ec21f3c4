ignored:
  - DL3008 # distributions drop old versions of a package, so a pin would break the build
