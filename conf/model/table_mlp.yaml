_target_: twinstep_zoo.table.TableMlp
