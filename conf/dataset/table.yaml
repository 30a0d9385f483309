# A CSV, TSV or Parquet file, or a folder of them. See docs/tables.md.
_target_: twinstep_zoo.table.Table
root: ???
target: ???
