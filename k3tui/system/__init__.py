"""Every call that differs between operating systems.

`posix.py`, for Linux and macOS, and `windows.py` each define all of these names.
"""

import sys

if sys.platform == "win32":
    from k3tui.system import windows as _system
else:
    from k3tui.system import posix as _system

# Files
DIRECT_READS = _system.DIRECT_READS
PARTIAL_FOLDER_MODE = _system.PARTIAL_FOLDER_MODE
open_descriptor = _system.open_descriptor
keep_until_closed = _system.keep_until_closed
replace_file = _system.replace_file
copy_permissions = _system.copy_permissions
file_stamp = _system.file_stamp
read_at = _system.read_at
sync_descriptor = _system.sync_descriptor
sync = _system.sync
reader_of = _system.reader_of
is_descriptor_path = _system.is_descriptor_path
spare_descriptors = _system.spare_descriptors
allow_holes = _system.allow_holes
allocated_bytes = _system.allocated_bytes

# Locks
lock_descriptor = _system.lock_descriptor
close_locked = _system.close_locked
awaits_heir = _system.awaits_heir

# The page cache
avoid_read_ahead = _system.avoid_read_ahead
avoid_caching = _system.avoid_caching
drop_cached_pages = _system.drop_cached_pages
evict_cached_pages = _system.evict_cached_pages

# Memory and processors
anonymous_pages = _system.anonymous_pages
system_memory = _system.system_memory
rss = _system.rss
peak_rss = _system.peak_rss
trim_heap = _system.trim_heap
share_one_heap = _system.share_one_heap
cpu_affinity = _system.cpu_affinity

# The terminal and the shell
DEFAULT_EDITOR = _system.DEFAULT_EDITOR
KILL_COMMAND = _system.KILL_COMMAND
prepare_terminal = _system.prepare_terminal
has_terminal = _system.has_terminal
stdin_bytes_waiting = _system.stdin_bytes_waiting
is_closed_pipe = _system.is_closed_pipe
quote = _system.quote
expand_wildcards = _system.expand_wildcards
split_command = _system.split_command

# Signals and processes
HANGUP = _system.HANGUP
STOP_WORK = _system.STOP_WORK
stop_signals = _system.stop_signals
accept_signals = _system.accept_signals
holds_lock = _system.holds_lock
send_signal = _system.send_signal
start_detached = _system.start_detached
new_event_loop = _system.new_event_loop
