import os

import psutil


def signal_another_thread(process, number):
    """Linux takes a thread's id for its process, and hands that thread the signal."""
    threads = [thread.id for thread in psutil.Process(process.pid).threads()]
    os.kill(max(set(threads) - {process.pid}) if psutil.LINUX else process.pid, number)
