"""A check of the routes that serve logs, for any monitor."""

import requests
from support import eventually

from asyncluster import sync


def check_two_dropped_actors(client, monitor_url):
    @sync.remote_class
    class Talker:
        def __init__(self, number):
            print("constructed", number)

        def speak(self, number):
            print("called", number)

    for number in range(2):
        Talker(number).speak(number)
    eventually(lambda: not client.status().actors)
    jobs = requests.get(f"{monitor_url}/get-jobs", params={"client_id": client.client_id}).json()
    assert [list(job) for job in jobs] == [["id", "job_id", "log_url", "download_url"]] * 2
    for number, job in enumerate(jobs):
        printed = f"constructed {number}\ncalled {number}\n"
        assert requests.get(job["log_url"]).json()["log"] == requests.get(job["download_url"]).text == printed
        assert (
            requests.get(f"{monitor_url}/ui/download-log", params={"job_id": job["job_id"]}).text == printed
        )
