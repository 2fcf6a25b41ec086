"""Fits the suite to Windows, and names each test that cannot run there or under Wine."""

import ctypes
import tempfile
from pathlib import Path

import pytest
from helpers import WINDOWS

from k3tui.files import supports_sparse_files

if WINDOWS:
    import windows

    windows.let_pilots_wait()

# They import modules that only POSIX has.
POSIX_MODULES = ["test_terminal.py", "test_syncing.py", "test_drives.py"]

_NOT_ON_WINDOWS = {
    "Windows has no file modes": [
        "test_a_private_file_stays_private",
        "test_what_is_beside_private_results_is_private",
        "test_saved_logits_follow_a_link_and_keep_its_mode",
        "test_it_and_its_journals_are_private",
    ],
    "Windows has no such device": [
        "test_a_redirected_stream_is_added_to[/dev/stdout]",
        "test_jobs_are_saved_when_a_result_cannot_be_written",
        "test_a_full_disk_under_stdout_still_saves_the_state",
        "test_an_export_adds_to_a_stream_and_keeps_a_file_private",
        "test_bad_input_is_explained_before_anything_runs[--prompt-file /dev/zero-2-over the limit of 8 MB]",  # noqa: E501
    ],
    "Windows forbids its folder's name": ["test_everyone_s_text_stays_text"],
    "Windows has no fork": ["test_a_forked_child_is_told_to_open_its_own_model"],
    "a backslash is no escape there": [
        r"test_a_mention_is_found_however_it_is_typed[Read @ferry\\ times.txt now-expected1]",
        r"test_a_mention_is_found_however_it_is_typed[@my\\ docs/a\\ b.md-expected3]",
        r"test_a_mention_is_found_however_it_is_typed[@it\\'s\\ \\(1\\).txt-expected4]",
    ],
    "Windows has no sed or bash": ["test_the_editor", "test_completion_for_bash"],
    "it counts descriptors": ["test_switching_presets_leaks_no_files_or_threads"],
    "Windows' paths are always Unicode": ["test_a_record_keeps_a_path_that_is_not_utf_8"],
}
_NOT_UNDER_WINE = {
    "test_a_job_that_cannot_fit_fails_alone": "Wine's own libraries take much of its 200 MB",
    "test_a_hundred_alternatives_for_each_token_stay_in_the_budget": "Wine takes much of 150 MB",
    "test_the_minimum_budget_that_is_named_works_and_holds": "each of Wine's threads takes 1 MB",
}
_NEED_SYMBOLIC_LINKS = [
    "test_the_model_s_files_are_no_outputs",
    "test_a_model_in_the_hugging_face_cache_needs_no_network",
    "test_a_part_of_a_model_in_the_cache_is_not_taken_for_all",
    "test_verify_uses_the_sums_that_hf_leaves[cache]",
    "test_another_revision_in_the_hugging_face_cache_is_not_fetched_again",
    "test_shards_on_two_drives_get_a_ring_that_reaches_both",
    "test_folders_that_work[hub_cache]",
    "test_a_bad_shard_is_named[target is gone-run]",
    "test_a_bad_shard_is_named[target is gone-verify]",
    "test_what_cannot_be_seen_is_explained",
    "test_a_folder_follows_no_link",
    "test_a_short_copy_serves_as_far_as_it_goes_and_a_link_is_no_copy",
    "test_only_our_own_download_is_deleted_and_not_while_it_is_needed",
]


def has_symbolic_links():
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        try:
            link.symlink_to(folder)
        except OSError:
            return False
        return link.is_symlink()


def skip_without_holes(folder):
    """For a test that makes a huge file with `truncate`, which on Windows always writes zeros."""
    if WINDOWS or not supports_sparse_files(folder):
        pytest.skip("a file's holes would take room here, and fill the drive")


def skip_what_cannot_run(items):
    if not WINDOWS:
        return
    reasons = {name: reason for reason, names in _NOT_ON_WINDOWS.items() for name in names}
    if hasattr(ctypes.windll.ntdll, "wine_get_version"):
        reasons |= _NOT_UNDER_WINE
    if not has_symbolic_links():
        reasons |= dict.fromkeys(_NEED_SYMBOLIC_LINKS, "symbolic links cannot be made here")
    for item in items:
        name = item.name if item.name in reasons else item.originalname
        if name in reasons:
            item.add_marker(pytest.mark.skip(f"{name}: {reasons[name]}"))
