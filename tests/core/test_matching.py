"""The matching queues against a model that only scans lists."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fabric_core.matching import ANY, DEEP, Entry, Posted, Unexpected

contexts = st.sampled_from([0, 1, 2**62])
sources = st.integers(0, 2)
# The last two have the same hash key as 0 and 1.
tags = st.sampled_from([0, 1, 2**63 - 1, 2**58, 2**58 + 1])


def fits(receive, message):
    return (
        receive.context == message.context
        and receive.source in (ANY, message.source)
        and receive.tag in (ANY, message.tag)
    )


class Matching(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.posted, self.unexpected = Posted(), Unexpected()
        self.receives, self.messages, self.matched = [], [], []
        self.made = 0

    def entry(self, context, source, tag):
        entry = Entry()
        self.made += 1
        entry.context, entry.source, entry.tag, entry.order = context, source, tag, self.made
        return entry

    def offer(self, message):
        expected = next((receive for receive in self.receives if fits(receive, message)), None)
        assert self.posted.match(message.context, message.source, message.tag) is expected
        if expected is None:
            self.unexpected.add(message)
            self.messages = sorted([*self.messages, message], key=lambda entry: entry.order)
        else:
            self.posted.remove(expected)
            self.receives.remove(expected)
            self.matched.append((expected, message))

    def post(self, receive):
        expected = next((message for message in self.messages if fits(receive, message)), None)
        assert self.unexpected.match(receive.context, receive.source, receive.tag) is expected
        if expected is None:
            self.posted.add(receive)
            self.receives = sorted([*self.receives, receive], key=lambda entry: entry.order)
        else:
            self.unexpected.remove(expected)
            self.messages.remove(expected)
            self.matched.append((receive, expected))

    @rule(context=contexts, source=sources, tag=tags)
    def a_message_arrives(self, context, source, tag):
        self.offer(self.entry(context, source, tag))

    @rule(context=contexts, source=st.just(ANY) | sources, tag=st.just(ANY) | tags)
    def a_receive_is_posted(self, context, source, tag):
        self.post(self.entry(context, source, tag))

    @precondition(lambda self: self.receives)
    @rule(data=st.data())
    def a_receive_is_cancelled(self, data):
        self.posted.remove(self.receives.pop(data.draw(st.integers(0, len(self.receives) - 1))))

    @precondition(lambda self: self.matched)
    @rule(data=st.data(), by_receiver=st.booleans())
    def a_match_is_undone(self, data, by_receiver):
        receive, message = self.matched.pop(data.draw(st.integers(0, len(self.matched) - 1)))
        if by_receiver:
            self.offer(message)
        else:
            self.post(receive)

    @invariant()
    def the_queues_hold_what_the_lists_do(self):
        assert (self.posted.entries(), self.posted.count) == (self.receives, len(self.receives))
        assert (self.unexpected.entries(), self.unexpected.count) == (self.messages, len(self.messages))


def test_a_deep_queue_is_searched_by_every_shape_in_order():
    unexpected, messages = Unexpected(), [Entry() for _ in range(DEEP + 100)]
    for order, message in enumerate(messages):
        message.source, message.tag, message.order = order % 3, order % 5, order
        unexpected.add(message)
    for source, tag in [(ANY, 4), (2, ANY), (1, 3), (ANY, ANY)] * 50:
        receive = Entry()
        receive.source, receive.tag = source, tag
        expected = next(message for message in messages if fits(receive, message))
        assert unexpected.match(0, source, tag) is expected
        unexpected.remove(expected)
        messages.remove(expected)
    assert unexpected.entries() == messages


TestMatching = Matching.TestCase
TestMatching.settings = settings(max_examples=60, stateful_step_count=60, deadline=None, derandomize=True)
