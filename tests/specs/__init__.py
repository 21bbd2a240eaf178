"""One module for each op family, which tells the generic tests all that they need to know of it.

`support.cases` imports every module here. Each defines:

- `OPS`, a list with an `OpSpec` for each op of the family;
- `variant_calls(make)`, which yields calls that together launch every kernel that the family
  compiles for the dtype of `make`, a `Maker`.
"""
