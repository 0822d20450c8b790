"""Bytes: blobs, files by their hash, and the mounts that name them."""

import hashlib
import shutil

from aiohttp import web


class Files:
    def __init__(self, cloud):
        self.cloud = cloud
        self.folder = cloud.folder / "files"
        self.folder.mkdir(exist_ok=True)
        self.mounts = {}
        self.url = None

    def put(self, data):
        blob_id = self.cloud.new_id("bl")
        (self.folder / blob_id).write_bytes(data)
        return blob_id

    def payload(self, message):
        """The bytes of a message that carries them either itself or in a blob."""
        return (self.folder / message.data_blob_id).read_bytes() if message.data_blob_id else message.data

    def unpack(self, mount_id, root):
        for file in self.mounts[mount_id]:
            path = root / file.filename.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / file.sha256_hex, path)
            path.chmod(file.mode or 0o644)

    async def transfer(self, request):
        path = self.folder / request.url.name
        if request.method == "PUT":
            data = await request.content.read()
            path.write_bytes(data)
            return web.Response(headers={"ETag": f'"{hashlib.md5(data).hexdigest()}"'})
        with path.open("rb") as file:
            file.seek(int(request.query.get("start", 0)))
            body = file.read(int(request.query.get("length", -1)))
        self.cloud.counts["downloaded_bytes"] += len(body)
        return web.Response(body=body)

    def BlobCreate(self, request, container):
        blob_id = self.cloud.new_id("bl")
        return {"blob_ids": [blob_id], "upload_urls": {"items": [f"{self.url}/{blob_id}"]}}

    def BlobGet(self, request, container):
        return {"download_url": f"{self.url}/{request.blob_id}"}

    def MountBatchedCheckExistence(self, request, container):
        missing = [each for each in request.sha256_hex_hashes if not (self.folder / each).exists()]
        return {"missing_sha256_hex_hashes": missing}

    def MountPutFile(self, request, container):
        path = self.folder / request.sha256_hex
        if request.WhichOneof("data_oneof"):
            self.cloud.counts["uploaded_bytes"] += path.write_bytes(self.payload(request))
        return {"exists": path.exists()}

    def MountGetOrCreate(self, request, container):
        # Named mounts are Modal's own builds of Python; `images` finds one on this machine by the name.
        files = sorted((file.filename, file.sha256_hex, file.mode) for file in request.files)
        checksum = hashlib.sha256(repr(files).encode()).hexdigest()
        mount_id = f"mo-{request.deployment_name or checksum}"
        self.mounts[mount_id] = list(request.files)
        return {"mount_id": mount_id, "handle_metadata": {"content_checksum_sha256_hex": checksum}}
