import pytest

from kvferry.connectors.config import Config
from kvferry.connectors.sizing import Host, Placement, count_slots
from kvferry.connectors.vllm import plugin
from kvferry.tiers.settings import ConfigError
from kvferry.tiers.url import TierUrl

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "num_bytes"),
    [
        *[(text, 64 * GIB) for text in ("64GiB", "64 gib", " 64Gi\r\n", 64 * GIB, str(64 * GIB))],
        *[(text, 64 * 10**9) for text in ("64GB", "64 g", 64e9, "0.064TB")],
    ],
)
def test_sizes(text, num_bytes):
    assert Config.from_extra_config({" CPU_Size": text}).cpu_size == num_bytes


@pytest.mark.parametrize(
    ("extra_config", "message"),
    [
        ({"cpu_sise": 1}, "unknown setting 'cpu_sise'. Did you mean 'cpu_size'"),
        ({"cpu_size": 1, "CPU_SIZE": 2}, "'cpu_size' is set twice"),
        *[
            ({"cpu_size": size}, r"bad cpu_size=.*64GiB")
            for size in ("lots", "1,5GB", "64 gigs", "64GiB each", "8Gbit", -1, 1.5, True, "")
        ],
        ({"cpu_size": 0}, "nowhere to keep KV"),
        ({"chunk_tokens": 0}, "bad chunk_tokens=0"),
        ({"chunk_tokens": True}, "bad chunk_tokens=True"),
        ({"load_timeout_s": float("nan")}, "bad load_timeout_s"),
        ({"tiers": ["/mnt/kv"]}, "'/mnt/kv' is not a URL"),
        ({"tiers": ["reddis://cache"]}, "Did you mean 'redis'"),
        ({"tiers": ["redis://cache:port"]}, "malformed host or port"),
        ({"tiers": ["file:///a?size=1&size=2"]}, "set twice"),
        ({"tiers": ["file:///a", "FILE:///a?size=1GB"]}, "listed twice"),
        ({"tiers": [f"file:///{n}" for n in range(9)]}, "at most 8"),
    ],
)
def test_a_bad_setting_is_named(extra_config, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_extra_config(extra_config)


def test_one_tier_needs_no_list():
    config = Config.from_extra_config({"tiers": " Redis://Cache:6379 "})
    assert list(map(str, config.urls)) == ["redis://cache:6379"]


@pytest.mark.parametrize(
    "tiers",
    [
        *("redis://user:hunter2@cache", "redis://:hunter2/x@cache", "redis://:1/hunter2@cache"),
        *("redis://:hunter2#x@cache", "redis://:a?hunter2@cache", "user:hunter2@cache"),
        *("redis://cache?password=hunter2", "redis://:[hunter2@cache", "redis:/:hunter2@cache"),
        *("redis://cache:6379,password=hunter2", "redis://cache/0&password=hunter2"),
        {"url": "redis://:hunter2@cache"},
    ],
)
def test_no_message_holds_a_password(tiers):
    try:
        config = Config.from_extra_config({"tiers": tiers})
        said = f"{config!r} {config.urls!r} {config.urls[0]}"
    except ConfigError as error:
        said = f"{error} {error.__cause__}"
    assert "hunter2" not in said


def test_escapes_in_a_url_are_decoded():
    url = TierUrl.parse("redis://us%40er:p%2Fss@[::1]:7000/2?prefix=a%20b")
    assert (url.username, url.password, url.query) == ("us@er", "p/ss", {"prefix": "a b"})
    assert str(url) == "redis://[::1]:7000/2"


class TestSizing:
    HOST = Host(1024 * GIB, 8, 1024 * GIB, 8)

    @pytest.mark.parametrize(
        ("host", "placement", "num_gib"),
        [
            (HOST, Placement(1, 1), 32),
            (HOST, Placement(8, 8), 256),
            (HOST, Placement(2, 8), 64),  # One of four data-parallel engines.
            (HOST, Placement(16, 8), 512),  # Over two hosts.
            (Host(1024 * GIB, 8, 1024 * GIB, 1), Placement(1, 1), 32),
            (Host(1024 * GIB, 8, 64 * GIB, 2), Placement(2, 2), 16),
            (Host(16 * GIB, 0, 16 * GIB, 0), Placement(1, 2), 2),
        ],
    )
    def test_the_default_is_a_quarter_of_this_engines_share(self, host, placement, num_gib):
        assert count_slots(None, GIB, 0, placement, host) == num_gib

    def test_staging_comes_out_of_the_size(self):
        assert count_slots(10 * GIB, GIB, GIB + 1, Placement(1, 1), self.HOST) == 8
        assert count_slots(0, GIB, GIB, Placement(1, 1), self.HOST) == 0

    @pytest.mark.parametrize(
        ("size", "host", "placement", "message"),
        [
            (1000 * GIB, HOST, Placement(1, 1), r"cpu_size=1000.0 GiB.*host's 1.0 TiB.*below 921"),
            (300 * GIB, HOST, Placement(2, 8), "for each of 4 engines"),
            (64 * GIB, Host(1024 * GIB, 8, 64 * GIB, 1), Placement(1, 1), "container's 64.0 GiB"),
            (64, HOST, Placement(1, 1), "does not hold one chunk"),
        ],
    )
    def test_a_size_that_cannot_work_is_refused(self, size, host, placement, message):
        with pytest.raises(ConfigError, match=message):
            count_slots(size, GIB, 0, placement, host)

    @pytest.mark.parametrize(
        "files",
        [
            {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "4096\n"},
            {
                "proc/self/cgroup": "0::/pod/box\n",
                "sys/fs/cgroup/pod/box/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": "4096\n",
            },
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/outside\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",
            },
        ],
    )
    def test_the_hosts_limits_are_read(self, tmp_path, files):
        gpu = {"class": "0x030200\n", "vendor": "0x10de\n"}
        files = files | {f"sys/bus/pci/devices/{n}/{k}": v for n in "ab" for k, v in gpu.items()}
        for name, text in (files | {"dev/nvidia3": "", "dev/nvidiactl": ""}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        host = Host.inspect(tmp_path)
        assert (host.container_bytes, host.num_gpus, host.num_container_gpus) == (4096, 2, 1)


def test_another_vllm_is_refused_only_when_the_connector_is_asked_for(monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    monkeypatch.setattr(plugin, "version", lambda name: "0.37.1")
    plugin.register()
    plugin.register()
    with pytest.raises(ConfigError, match=r"vllm 0.37.1 is installed. Install vllm==0.36.0"):
        KVConnectorFactory.get_connector_class_by_name("KVFerryConnector")
    monkeypatch.setattr(plugin, "version", lambda name: "0.36.0+cu130")
    assert KVConnectorFactory.get_connector_class_by_name("KVFerryConnector")
