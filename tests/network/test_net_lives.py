"""Packets that a fault rule or a socket holds when their QP is reset or destroyed."""
import pytest

LINKS = {"ring": ["--link", "ring"], "udp": ["--link", "udp"]}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("rule", ["delay=100ms,op=send", "reorder,op=send,nth=1"])
def test_a_held_request_does_not_reach_the_next_connection(cluster, link, rule):
    cluster.a.run("path_cases", "reconnect_with_the_same_psn",
                  options=[*LINKS[link], "--fault", rule])


def test_a_request_in_the_socket_does_not_reach_the_next_connection(cluster):
    for _ in range(10):
        cluster.a.run("path_cases", "reconnect_with_the_same_psn", options=LINKS["udp"])


@pytest.mark.parametrize("link", LINKS)
def test_a_held_ack_outlives_its_qp(cluster, link):
    cluster.a.run("path_cases", "receiver_leaves_at_once", env={"RETRIES": "0"},
                  options=[*LINKS[link], "--fault", "delay=300ms,op=ack"])


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("retries, outcome", [(0, "transport retry counter exceeded"),
                                              (1, "success")])
def test_an_injected_loss_costs_a_retry(cluster, link, retries, outcome):
    case = cluster.a.run("path_cases", "write_four_packets", env={"RETRIES": str(retries)},
                         options=[*LINKS[link], "--fault", "drop,op=write,nth=2"])
    assert case.stdout == f"{outcome}\n"
