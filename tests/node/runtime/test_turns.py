import threading

from node.runtime.child.turns import Turns
from tests.support.waiting import wait_for


def test_the_most_urgent_goes_next_and_a_claim_holds_back_only_the_less_urgent():
    turns = Turns()
    order = []

    def take(priority):
        with turns.take(priority):
            order.append(priority)

    threads = [threading.Thread(target=take, args=(each,)) for each in (3, 1, 0, 2)]
    with turns.claim(2):
        with turns.take(2):
            for thread in threads:
                thread.start()
            wait_for(lambda: len(turns._claims) == 6)
            assert not order
        wait_for(lambda: len(turns._claims) == 2)
        assert order == [0, 1, 2]
    for thread in threads:
        thread.join()
    assert order == [0, 1, 2, 3]
