package ssh

import (
	"net"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyAnAnnouncementWithTheJobsKeyFromItsOwnAddressCounts(t *testing.T) {
	ours, theirs := newJob(t), newJob(t)
	stranger := must(net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP("127.0.0.3")}))
	defer stranger.Close()
	ours.Port = stranger.LocalAddr().(*net.UDPAddr).Port
	theirs.Port = ours.Port
	found := make(chan string, 4)
	require.NoError(t, ours.ListenForAnnouncements(t.Context(), "127.0.0.2", func(host, address string) { found <- host + " " + address }))

	require.NoError(t, ours.Announce(t.Context(), "passed-on", "127.0.0.3"))
	overheard := make([]byte, maxAnnouncement)
	overheard = overheard[:must(stranger.Read(overheard))]
	for _, datagram := range [][]byte{overheard, overheard[:20], nil} {
		must(stranger.WriteTo(datagram, must(net.ResolveUDPAddr("udp", "127.0.0.2:"+strconv.Itoa(ours.Port)))))
	}
	require.NoError(t, theirs.Announce(t.Context(), "other-job", "127.0.0.2"))
	require.NoError(t, ours.Announce(t.Context(), "w0", "127.0.0.2"))

	assert.Equal(t, "w0 127.0.0.1", <-found)
}
