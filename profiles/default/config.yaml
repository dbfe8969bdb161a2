# A path has the key of what it is made from, so a changed command or param reruns nothing.
rerun-triggers: mtime
# Every job can be started again: it resumes, or finds its work done.
rerun-incomplete: true
# The pipeline holds a lock of the operating system instead, which ends with it after a kill.
nolock: true
