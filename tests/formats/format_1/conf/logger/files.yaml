# Only the run folder's files, which are always written.
{}
