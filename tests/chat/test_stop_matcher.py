"""Stop strings in text that arrives in pieces."""

from k3tui.chat.stop_matcher import StopMatcher


def test_a_possible_start_is_held_until_it_fails_or_matches():
    matcher = StopMatcher(["END"])
    assert [matcher.push(text) for text in ("an E", "gg E", "N")] == ["an ", "Egg ", ""]
    assert (matcher.held, matcher.matched) == ("EN", "")
    assert matcher.push("D and more") == matcher.push("after") == matcher.flush() == ""
    assert matcher.matched


def test_what_is_held_at_the_end_is_released():
    matcher = StopMatcher(["END"])
    assert (matcher.push("THE EN"), matcher.flush(), matcher.held) == ("THE ", "EN", "")


def test_a_stop_may_begin_in_the_context_but_not_lie_wholly_in_it():
    matcher = StopMatcher(["END"])
    matcher.add_context("END")
    assert (matcher.push("s"), matcher.matched) == ("s", "")
    matcher.add_context("EN")
    assert (matcher.push("Ds"), matcher.matched) == ("", "END")


def test_a_hidden_token_matches_only_a_stop_that_spells_all_of_it():
    matcher = StopMatcher(["|", "\n<|turn|>user"])
    assert [matcher.push("a\n"), matcher.push_hidden("<|turn|>"), matcher.held] == ["a", "", "\n"]
    assert [matcher.push("tool\n"), matcher.push_hidden("<|pad|>")] == ["\ntool", ""]
    assert not matcher.matched
    assert [matcher.push_hidden("<|turn|>"), matcher.push("user")] == ["", ""]
    assert matcher.matched == "\n<|turn|>user"
