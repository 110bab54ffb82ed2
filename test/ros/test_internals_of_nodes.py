"""What `middleware/lifecycle.py` and `middleware/unspun.py` rely on inside rclpy."""

import threading
from concurrent.futures import Future

import rclpy
from rclpy.lifecycle import TransitionCallbackReturn
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from std_msgs.msg import String
from std_srvs.srv import SetBool

from amr_trt.ros.middleware.lifecycle import GuardedNode, given_parameters
from amr_trt.ros.middleware.unspun import LateService, UnspunPublisher, UnspunService


def client_of(robot, name):
    client = robot.node.create_client(SetBool, name)
    robot.until(client.service_is_ready)
    robot.spin(0.3)  # The server must also discover the client, or its answer is lost.
    return client


def test_a_node_tells_its_state_and_outlives_a_transition_that_is_not_valid(robot):
    node = GuardedNode("guarded", context=robot.context, namespace=robot.namespace)
    robot.callback(node.destroy_node)
    robot.executor.add_node(node)
    assert node.trigger_activate() == TransitionCallbackReturn.FAILURE
    assert not robot.transition("guarded", 99) and node.state == "unconfigured"
    assert node.trigger_configure() == TransitionCallbackReturn.SUCCESS
    assert node.state == robot.state("guarded") == "inactive"


def test_parameters_that_were_given_are_known_without_being_declared(robot):
    node = rclpy.create_node(
        "given",
        context=robot.context,
        cli_args=["--ros-args", "-p", "typed:=1"],
        parameter_overrides=[Parameter("passed", value="two")],
    )
    robot.callback(node.destroy_node)
    given = {key: parameter.value for key, parameter in given_parameters(node).items()}
    assert given == {"typed": 1, "passed": "two"} and not node.has_parameter("typed")


def test_an_unspun_publisher_counts_its_readers_and_leaves_the_graph(robot):
    publisher = UnspunPublisher(robot.node, String, "words", QoSProfile(depth=1))
    assert publisher.readers == 0
    heard = robot.heard("words", String)
    robot.until(lambda: heard, lambda: publisher.publish(String(data="hello")), 0.05)
    assert heard[0].data == "hello" and publisher.readers == 1
    publisher.close()
    robot.until(lambda: not robot.node.count_publishers(f"{robot.namespace}/words"))


def test_an_unspun_service_keeps_a_call_until_it_is_taken(robot):
    service = UnspunService(robot.node, SetBool, "ask")
    client = client_of(robot, "ask")
    assert service.take() is None
    answer = client.call_async(SetBool.Request(data=True))
    request, caller = robot.until(service.take)
    assert request.data and not answer.done()
    service.answer(caller, SetBool.Response(message="yes"))
    robot.until(answer.done)
    assert answer.result().message == "yes"
    service.close()
    service.answer(caller, SetBool.Response())  # Work that ends after a close is no error.


def test_a_late_service_holds_up_no_other_call_and_answers_from_any_thread(robot):
    works = {False: Future(), True: Future()}
    started = []

    def start(request):
        started.append(request.data)
        return works[request.data]

    service = LateService(
        robot.node, SetBool, "ask", start, lambda text: SetBool.Response(message=text)
    )
    client = client_of(robot, "ask")
    answers = {key: client.call_async(SetBool.Request(data=key)) for key in works}
    robot.until(lambda: len(started) == 2)
    for key in (True, False):
        assert not answers[key].done()
        threading.Thread(target=works[key].set_result, args=[str(key)]).start()
        robot.until(answers[key].done)
        assert answers[key].result().message == str(key)
    service.close()
    robot.until(lambda: not client.service_is_ready())
