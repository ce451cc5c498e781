package config

import "fmt"

const passwordMeaning = "The [password](../settings.md#passwords) of `username`."

// clusterFile has one entry for each key, in the order in which they are printed. Reading, printing,
// the defaults and the reference all follow from it.
var clusterFile = []setting{
	{key: "name", initial: "metropolis", meaning: "The cluster's name: up to 63 lower-case letters, digits and hyphens."},
	{key: "network", within: []setting{
		{key: "podCIDR", field: "pod_cidr", initial: "10.192.0.0/11",
			meaning: "Pods' addresses, from a /8 to a /24. Each node takes a /24, so the default has room for 8,192."},
		{key: "serviceCIDR", field: "service_cidr", initial: "10.224.0.0/16",
			meaning: "Services' addresses, from a /12 to a /28. The first is the Kubernetes API's, and the tenth is DNS's."},
		{key: "domain", format: lowerCase{}, initial: "cluster.local", meaning: "The DNS domain of Services."},
	}},
	{key: "api", within: []setting{
		{key: "address", meaning: "A free address on the nodes' network, which floats among the controllers."},
		{key: "names", format: lowerCase{},
			meaning: fmt.Sprintf("Up to %d more DNS names and addresses for the Kubernetes API's certificate. Quote a wildcard: `\"*.example.com\"`.", maxNames)},
	}},
	{key: "certificates", within: []setting{
		{key: "lifetime", format: duration{}, initial: "720h",
			meaning: "How long Kubernetes' certificates last, " + between(minLifetime, maxLifetime, formatDuration) + ". They [renew themselves](../upkeep.md#certificates)."},
	}},
	{key: "etcd", within: []setting{
		{key: "quota", field: "quota_bytes", format: size{}, initial: "4Gi",
			meaning: "The most that etcd stores, " + between(minQuota, maxQuota, formatSize) + ". When it is reached, see [upkeep](../upkeep.md#etcd-is-full)."},
	}},
	{key: "snapshots", within: []setting{
		{key: "interval", format: duration{}, initial: "1h",
			meaning: "How often each member takes a [snapshot](../backup.md#fetch-a-snapshot), " + between(minSnapshotInterval, maxSnapshotInterval, formatDuration) + "."},
		{key: "keep", format: count{"snapshots", maxSnapshots}, initial: "24",
			meaning: fmt.Sprintf("How many each member keeps, if it has room, up to %d. With `0` it takes none, and erases those it has.", maxSnapshots)},
	}},
	{key: "logs", within: []setting{
		{key: "syslog", meaning: "Where each node [ships its log](../monitoring.md#shipping-logs) by syslog, such as `tls://logs.example.com:6514`."},
		{key: "otlp", meaning: "Where it does so by OTLP over HTTP, such as `https://logs.example.com:4318`."},
		{key: "ca", format: certificates{}, meaning: "The text of PEM certificates to trust for these, beside the public ones."},
	}},
	{key: "updates", within: []setting{
		{key: "keys", meaning: fmt.Sprintf("Up to %d public keys that may [sign updates](../update.md#keys), beside that of the cluster's first image.", maxUpdateKeys)},
	}},
	{key: "builtins", within: []setting{
		builtin("podNetwork", "disable_pod_network", "the WireGuard pod network"),
		builtin("kubeProxy", "disable_kube_proxy", "kube-proxy"),
		builtin("dns", "disable_dns", "the cluster's DNS"),
		builtin("volumes", "disable_volumes", "node-local volumes"),
		builtin("networkPolicy", "disable_network_policy", "NetworkPolicy, which needs `podNetwork`"),
		builtin("loadBalancer", "disable_load_balancer", "LoadBalancer Services"),
		builtin("metrics", "disable_metrics", "the metrics API"),
	}},
	{key: "dns", within: []setting{
		{key: "forward", within: []setting{
			{key: "domain", format: domainName{}, meaning: "Required: a domain whose names pods [look up elsewhere](../workloads.md#dns). `.` replaces the nodes' name servers."},
			{key: "servers", meaning: fmt.Sprintf("Up to %d addresses of its name servers, each with a port if that is not 53.", maxForwardServers)},
		}},
		{key: "hosts", within: []setting{
			{key: "name", format: domainName{}, meaning: "Required: a name that pods' name server answers for itself."},
			{key: "addresses", meaning: fmt.Sprintf("Up to %d addresses of it.", maxHostAddresses)},
		}},
	}},
	{key: "loadBalancer", field: "load_balancer", within: []setting{
		{key: "pools", meaning: "Free addresses on the nodes' network for [LoadBalancer Services](../network.md#services): CIDRs, or ranges with a hyphen."},
	}},
	{key: "registries", within: []setting{
		{key: "host", meaning: "Required: a registry as images name it, or a mirror as its URL names it, with the port if there is one. `\"*\"` gives mirrors to every registry that has none."},
		{key: "mirrors", meaning: "URLs to try in order, before the host itself."},
		{key: "ca", format: certificates{}, meaning: "The text of PEM certificates to trust for this host, beside the public ones."},
		{key: "username", field: "login.username", format: freeText{}, meaning: "The login at this host, for pods that bring no pull secret for the image."},
		{key: "password", field: "login.password", format: freeText{}, meaning: passwordMeaning},
	}},
	{key: "proxy", within: []setting{
		{key: "url", meaning: "An HTTP proxy for pulling images. Pods do not inherit it."},
		{key: "username", field: "login.username", format: freeText{}, meaning: "The login at the proxy."},
		{key: "password", field: "login.password", format: freeText{}, meaning: passwordMeaning},
		{key: "except", meaning: "Domains, addresses and CIDRs to reach directly."},
	}},
	{key: "extraArgs", field: "extra_args", within: []setting{
		extraArgs("apiserver", "apiserver", "the apiserver"),
		extraArgs("controllerManager", "controller_manager", "the controller-manager"),
		extraArgs("scheduler", "scheduler", "the scheduler"),
		extraArgs("kubelet", "kubelet", "the kubelet"),
		extraArgs("kubeProxy", "kube_proxy", "kube-proxy"),
	}},
}

func builtin(key, field, what string) setting {
	return setting{key: key, field: field, format: enabled{}, meaning: "`false` [turns off](../workloads.md#replacing-a-built-in) " + what + "."}
}

func extraArgs(key, field, component string) setting {
	return setting{key: key, field: field, format: freeText{}, meaning: "[More flags](../settings.md#extra-flags) for " + component + "."}
}

// between says which values checkBetween allows.
func between[T any](least, most T, format func(T) string) string {
	return fmt.Sprintf("from `%s` to `%s`", format(least), format(most))
}
