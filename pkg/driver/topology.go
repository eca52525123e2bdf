package driver

import (
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

const (
	zoneKey = "topology.exa.csi.ddn.com/zone"
	// everyNodeKey gives each node a segment, as the provisioner refuses a node that reports none.
	everyNodeKey = "topology.exa.csi.ddn.com/lustre"
)

func nodeTopology(zone string) *csi.Topology {
	segments := map[string]string{everyNodeKey: "true"}
	if zone != "" {
		segments[zoneKey] = zone
	}
	return &csi.Topology{Segments: segments}
}

// zonesOf lists the zones that a request allows, best first. If the best node has no zone, any will do.
func zonesOf(requirement *csi.TopologyRequirement) []string {
	var zones []string
	for i, topology := range slices.Concat(requirement.GetPreferred(), requirement.GetRequisite()) {
		zone := topology.GetSegments()[zoneKey]
		if zone == "" && i == 0 {
			return nil
		}
		if zone != "" && !slices.Contains(zones, zone) {
			zones = append(zones, zone)
		}
	}
	return zones
}

func volumeTopology(zone string) []*csi.Topology {
	if zone == "" {
		return nil
	}
	return []*csi.Topology{{Segments: map[string]string{zoneKey: zone}}}
}
