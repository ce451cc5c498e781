package config

import (
	"encoding/binary"
	"net/netip"

	pb "metropolis.local/proto/metropolis/v1"
)

// podRangeBits is the length of each node's pod range.
const podRangeBits = 24

// PodRange returns the n-th of the nodes' pod ranges, if the cluster's range has that many.
func PodRange(settings *pb.ClusterSettings, n int) (netip.Prefix, bool) {
	whole, err := netip.ParsePrefix(settings.GetNetwork().GetPodCidr())
	if err != nil || whole.Bits() > podRangeBits || n >= 1<<(podRangeBits-whole.Bits()) {
		return netip.Prefix{}, false
	}
	first := whole.Addr().As4()
	binary.BigEndian.PutUint32(first[:], binary.BigEndian.Uint32(first[:])+uint32(n)<<(32-podRangeBits))
	return netip.PrefixFrom(netip.AddrFrom4(first), podRangeBits), true
}
